"""The FUSE front end. It translates; the logic is in nvstore.fs."""
