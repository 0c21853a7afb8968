"""From a user's file to text, and from text or a chat to a language model's tokens."""
