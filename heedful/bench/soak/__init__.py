"""`heedful bench soak`: many clients on every kind of route for a long time, and what must hold meanwhile."""
