"""The handlers of the trainer."""
