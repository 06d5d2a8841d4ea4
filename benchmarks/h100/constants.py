"""What the model takes an H100 to be. Only timings on a GPU may change these: see `make gpu-tune`.

The clock, the latencies of memory, and the costs of a launch, a program and a grid barrier are from
github.com/RRZE-HPC/gpu-benches at 1038c5d (gpu-latency/gh200.txt and gpu-small-kernels/h200*.txt:
the H100's chip with other memory). 3 TB/s and 800 TFLOP/s were seen on an H100, for a copy and a
bfloat16 matmul. Every other latency and throughput is recalled or guessed, and has no source that
was checked.
"""

SMS, SCHEDULERS = 132, 4  # multiprocessors, and the warp schedulers of each
SM_REGISTERS, SM_SHARED_BYTES, SM_WARPS, SM_PROGRAMS = 65536, 233472, 64, 32
CYCLES_PER_US = 1980
BYTES_PER_US = 3.0e6
SM_BYTES_PER_CYCLE = 64
PROGRAMS_PER_US = 1660  # how fast they start
SMALL_BUFFER = 2**22  # bytes that stay in L2
FLOPS_PER_US = {8: 67e6, 4: 67e6, 2: 800e6}  # by the bytes of an element; float32 without TF32
GAP_US = 1.3  # between two kernels of a CUDA graph
HOST_US = 8.0  # for one call from Python

# In cycles
DRAM, L2, L1 = 685, 280, 32
GRID_BARRIER = 2400
TAKEN_BRANCH = 12
LATENCY = {"MUFU": 18, "LDS": 25, "LDSM": 27, "SHFL": 24, "LDL": L1, "LDC": 26, "HGMMA": 64}
OTHER_LATENCY, OPERANDS_READ = 20, 12
LOADS = "LDG", "LDGSTS", "ATOMG"
# The unit of each opcode, and the cycles that one warp holds it. "memory" is one for the whole SM.
UNITS = {
    opcode: (unit, cycles)
    for unit, cycles, opcodes in [
        ("special", 8, "MUFU F2F F2I I2F FRND POPC FLO"),
        ("integer", 2, "IADD3 LOP3 SHF PRMT LEA ISETP FSETP FSET FMNMX FSEL SEL MOV F2FP VIMNMX"),
        ("multiply", 2, "IMAD VIADD"),
        ("tensor", 6, "HMMA HGMMA"),
        ("memory", 1, "LDS STS LDSM STSM SHFL LDL STL LDG LDGSTS STG ATOMG REDG"),
    ]
    for opcode in opcodes.split()
}
