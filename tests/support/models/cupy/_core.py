def array(obj):
    return obj
