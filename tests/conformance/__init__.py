"""What every backend must do. A store added to STORES inherits all of it."""
