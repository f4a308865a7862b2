"""The console backend: `tracker` decides when to print, `report` what it says, and `progress` draws the bar."""
