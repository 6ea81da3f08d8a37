"""What operators see and do. The admin and `manage.py distlock` both call this."""
