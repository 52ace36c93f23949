"""File formats: each turns a file into descriptions of its arrays, and into tables of labels.

A format says where an array's bytes are, and the read kernel then fetches them. Only an array that
the kernel cannot decode is read here, slowly, through the format's own library.
"""
