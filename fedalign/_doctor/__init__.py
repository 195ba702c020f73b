"""`fedalign doctor`: does this machine give right and repeatable results, and how fast?"""
