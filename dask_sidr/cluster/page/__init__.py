"""The static files of the live page, which ``scheduler.page`` serves on the dashboard's port."""
