"""Policy files and bundled profiles: reading them, choosing one for a library, and drafting a new one."""

from stanch.policy.choice import Chosen, choose_policy

__all__ = ["Chosen", "choose_policy"]
