_native._C_API:
    _C_API: object
