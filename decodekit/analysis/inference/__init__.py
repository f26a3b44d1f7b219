"""Which settings wrote these texts?"""
