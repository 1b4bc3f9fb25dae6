#define kAvx512Kernels kEmulatedAvx512Kernels
#include "isa/avx512.cpp"
