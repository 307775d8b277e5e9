// SwiGLU and its derivative, shared by the dense op and the experts. With `gelu` they are GeGLU's.
#pragma once

#include "simd.h"

inline namespace ISA {

inline Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// The tanh GELU of x is x · sigmoid(kGeluLinear · x + kGeluCubic · x³), as its SiLU is x · sigmoid(x).
constexpr float kGeluLinear = 1.5957691216057308f, kGeluCubic = 0.044715f * kGeluLinear;

inline Floats openness(Floats gate, bool gelu) { return sigmoid(gelu ? gate * (kGeluLinear + kGeluCubic * gate * gate) : gate); }

inline Floats swiglu(Floats gate, Floats up, bool gelu) { return gate * openness(gate, gelu) * up; }

struct SwigluGradient {
  Floats gate, up;

  SwigluGradient(Floats grad, Floats gate_value, Floats up_value, bool gelu) {
    const Floats open = openness(gate_value, gelu);
    const Floats slope = gelu ? gate_value * (kGeluLinear + 3 * kGeluCubic * gate_value * gate_value) : gate_value;
    gate = grad * up_value * open * (1.f + slope * (1.f - open));
    up = grad * gate_value * open;
  }
};

}  // namespace ISA
