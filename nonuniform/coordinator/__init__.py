"""The process that orders commits and changes of membership, with its protocol and clients."""
