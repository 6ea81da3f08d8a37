"""The admin's pages. `django_distlock.admin` registers them."""
