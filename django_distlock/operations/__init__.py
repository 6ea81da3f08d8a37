"""What operators see and do. The admin and `manage.py distlock` are both doors on this."""
