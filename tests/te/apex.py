"""`fused_weight_gradient_mlp_cuda` in plain torch: apex's kernel for Megatron's `gradient_accumulation_fusion`."""


def wgrad_gemm_accum_fp32(inputs, grad_output, main_grad):
    main_grad.addmm_(grad_output.flatten(0, -2).float().T, inputs.flatten(0, -2).float())
