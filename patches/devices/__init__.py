"""One class for each kind of device."""
