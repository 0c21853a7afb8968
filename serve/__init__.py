"""The engine, the HTTP routes and the viewer."""
