"""What every layer shares: time, text, threads and connection pools."""
