"""The benchmark cases. Every module here is found by bench/run; model.py says what one holds."""
