"""Everything that depends on a private API, or on the version, of torch, Triton or CPython.

The rest of tritongrad uses only public APIs, which `make lint` checks. Each public name in this
package is a *hook*, and has a probe in tests/compat/ that shows the behaviour we rely on. When a
new release breaks tritongrad, run the probes first.
"""
