"""The console backend: `tracker` decides when to print, `report` what it says, and `screen` how it is drawn."""
