"""What a job stores about itself: its record, lock, journal and manifest."""
