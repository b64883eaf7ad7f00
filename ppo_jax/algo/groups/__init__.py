"""The group critic, after MA-POCA (Cohen et al., 2022). `critic.py` explains it."""
