"""The bag classifier, and the way from a user's images to the digits that it reads."""
