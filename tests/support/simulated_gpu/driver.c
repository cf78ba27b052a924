/* What torch's C++ asks of CUDA before a backward pass. Loaded before torch, these take the place of its own. */

int simulated_gpus;

/* c10::cuda::device_count() */
signed char _ZN3c104cuda12device_countEv(void) { return simulated_gpus; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *active = 1;
    return 0;
}
