"""This package loads trained models and plays episodes with them."""
