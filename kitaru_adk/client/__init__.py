"""Looking at executions and steering them from any process: `KitaruClient`, comparing, exports and retention."""
