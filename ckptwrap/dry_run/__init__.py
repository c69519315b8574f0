"""`estimate`: whether a step fits a device, and with what plan, from dry runs."""
