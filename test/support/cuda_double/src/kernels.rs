//! The real cuDNN compiles a kernel only if the driver has these functions. With no GPU visible, it
//! calls none of them.

use crate::control::NOT_SUPPORTED;

macro_rules! unsupported {
    ($($name:ident)*) => { driver! { $(fn $name() { Err(NOT_SUPPORTED) })* } };
}

unsupported! {
    cuCtxGetCurrent cuCtxGetDevice cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent
    cuDevicePrimaryCtxRelease cuDevicePrimaryCtxReset cuFuncGetAttribute cuFuncSetAttribute
    cuGetErrorName cuKernelGetAttribute cuKernelSetAttribute cuLaunchCooperativeKernel
    cuLaunchKernelEx cuLibraryGetKernel cuLibraryLoadData cuLibraryLoadFromFile
    cuLibraryUnload cuLinkAddData cuLinkAddData_v2 cuLinkAddFile_v2 cuLinkComplete cuLinkCreate
    cuLinkCreate_v2 cuLinkDestroy cuMemcpyDtoH_v2 cuModuleGetGlobal_v2
    cuModuleLoadDataEx cuModuleLoadFatBinary cuModuleUnload
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxPotentialClusterSize
    cuTensorMapEncodeTiled
}
