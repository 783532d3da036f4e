/* libopapi.so's argument descriptors. No operator reads one, so they only have to be non-null. */
#include "../cann.h"

static char descriptor;

CANN_API void *aclCreateTensor(void) { return &descriptor; }
CANN_API void *aclCreateScalar(void) { return &descriptor; }
CANN_API void *aclCreateIntArray(void) { return &descriptor; }
CANN_API void *aclCreateBoolArray(void) { return &descriptor; }
CANN_API void *aclCreateFloatArray(void) { return &descriptor; }
CANN_API void *aclCreateTensorList(void) { return &descriptor; }
CANN_API void *aclCreateScalarList(void) { return &descriptor; }

CANN_API int aclDestroyTensor(void *tensor) { return ACL_OK; }
CANN_API int aclDestroyScalar(void *scalar) { return ACL_OK; }
CANN_API int aclDestroyIntArray(void *array) { return ACL_OK; }
CANN_API int aclDestroyBoolArray(void *array) { return ACL_OK; }
CANN_API int aclDestroyFloatArray(void *array) { return ACL_OK; }
CANN_API int aclDestroyTensorList(void *list) { return ACL_OK; }
CANN_API int aclDestroyScalarList(void *list) { return ACL_OK; }

/* One operator asks for scratch space, so that torch_npu's workspace pool is used. */
CANN_API int aclnnReluGetWorkspaceSize(void *self, void *out, uint64_t *size, void **executor) {
    *size = 4096;
    return ACL_OK;
}
