/* AscendCL's media buffers. They have a file of their own because the split layout gives them a library. */
#include "cann.h"

int acldvppMalloc(void **out, size_t size)
{
    return out && size ? rtDvppMalloc(out, size, MODULE_DVPP) : ACL_BAD_ARGUMENT;
}

int acldvppMallocWithCfg(void **out, size_t size, int policy, const aclrtMallocConfig *cfg)
{
    return out && size ? rtDvppMallocWithFlag(out, size, policy, MODULE_DVPP) : ACL_BAD_ARGUMENT;
}

int acldvppFree(void *ptr) { return ptr ? rtDvppFree(ptr) : ACL_BAD_ARGUMENT; }
