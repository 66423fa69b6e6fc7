"""From the paths a user gives to the bytes of each library."""
