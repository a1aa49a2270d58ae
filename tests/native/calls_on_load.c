/* A library that calls CUDA as it loads, while the dynamic loader's lock is held. */
int cuMemcpyDtoH_v2(void);

__attribute__((constructor)) static void on_load(void)
{
    cuMemcpyDtoH_v2();
}
