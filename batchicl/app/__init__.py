"""The application: what is built on the library, with one folder for each feature.

A feature's folder holds its logic, its command and any page. The library never imports this package, and this package
uses the library only through its public calls.
"""
