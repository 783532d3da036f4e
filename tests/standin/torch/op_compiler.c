/* libacl_op_compiler.so. Just-in-time compilation reads as off, which sends operators to libopapi.so. */
#include <stdio.h>

#include "../cann.h"

static const char OFF[] = "disable";

CANN_API size_t aclGetCompileoptSize(int option) { return sizeof OFF; }

CANN_API int aclGetCompileopt(int option, char *value, size_t length)
{
    snprintf(value, length, "%s", OFF);
    return ACL_OK;
}

CANN_API int aclrtGetSysParamOpt(int option, int64_t *value)
{
    *value = 0;
    return ACL_OK;
}
