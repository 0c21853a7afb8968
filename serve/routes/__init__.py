"""One module per family of routes. Each only translates its wire format."""
