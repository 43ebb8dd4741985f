"""The C extensions. Everything else about the build is in pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("nvstore.base._checksum", ["nvstore/base/_checksum.c"], libraries=["isal"]),
        Extension("nvstore.base._coding", ["nvstore/base/_coding.c"], libraries=["isal"]),
        Extension(
            "nvstore_client.fuse._hook", ["client/nvstore_client/fuse/_hook.c"], libraries=["dl"]
        ),
    ]
)
