"""Prints kernels as C with GCC's vector extensions.

`vectorize/` turns a kernel into loop nests, as data, and the modules here print those:

    module         a host program as one C file, and the Python that calls it
    host_loop      a loop over launches, as a C function
    kernel         a kernel as a C function: its loops, branches and matrix products
    nest_printer   the loops of one nest, and its reductions
    values         the loads, arithmetic and stores in the body of a nest
    function       the text of the function being printed, and the arrays that hold its tiles
    ops            types, literals, and calls of the vector operations in `include/`
"""
