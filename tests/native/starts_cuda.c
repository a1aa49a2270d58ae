/* Starts CUDA, and says whether the injected library loads. It builds against any glibc. */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <stdio.h>
#include <stdlib.h>

int main(void)
{
    printf("glibc %s\n", gnu_get_libc_version());
    void *libcuda = dlopen("libcuda.so.1", RTLD_NOW);
    if (!libcuda)
        return puts(dlerror()), 1;
    printf("cuInit gives %d\n", ((int (*)(int))dlsym(libcuda, "cuInit"))(0));
    /* With no GPU, cuInit may give up before it comes to this. */
    const char *helper = getenv("CUDA_INJECTION64_PATH");
    puts(!helper ? "no helper" : dlopen(helper, RTLD_NOW) ? "the helper loads" : dlerror());
    return 0;
}
