"""`heedful serve --replicas`: copies of the application behind one port, on Ray Serve."""
