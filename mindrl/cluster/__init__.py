"""Worker groups, in this process or on Ray, and the driver's handle on the role that a group runs."""
