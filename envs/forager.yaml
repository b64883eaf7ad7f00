env:
  id: forager.py:Forager
