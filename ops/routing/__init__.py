"""Which kernel a call takes, and why."""
