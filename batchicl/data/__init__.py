"""Users' tables and task folders, in and out."""
