"""From a user's files, or a built-in text, to the sequences that a model is run on.

text.py is the way in. A stored job holds only a checksum of its tokens, so a change to what is
drawn, or to a built-in text, must keep the older choice for it: see planning/updates.py.
"""
