# The bytes of the library of bind.cpp, for preload.cpp.
  .section .rodata
  .globl roundel_loopback_start, roundel_loopback_end
roundel_loopback_start:
  .incbin "libroundel_loopback.so"
roundel_loopback_end:
  .section .note.GNU-stack, "", %progbits
