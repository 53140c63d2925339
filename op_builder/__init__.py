"""A builder class per op; `all_ops` lists them.

Nothing may be imported here: DeepSpeed imports any `op_builder` that lies in the working directory.
"""
