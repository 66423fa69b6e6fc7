"""From what the analyses found to what a report says."""
