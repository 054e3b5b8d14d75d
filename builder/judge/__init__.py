"""The judge, which says where an image stands. Every command that needs to know asks `standing.standing_of`.

It is a pure function of the image's facts, its runs, the policy and the time. It reads no file, no registry and no
clock, and what it does not know never counts as a pass.
"""
