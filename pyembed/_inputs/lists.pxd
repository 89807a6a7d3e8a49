from .column cimport Column, Content


cpdef Column flatten(items, str name, Content content)
