"""The device, several processes, threads, locks and the console. Nothing here knows about data or methods."""
